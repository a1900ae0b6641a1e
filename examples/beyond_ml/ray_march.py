"""Draws a scene by marching a ray through each pixel, and saves it as ray_march.png.

Control flow can depend on data: `while` marches a tile of rays until the last has stopped, and `match`
picks each shape's formula from a table that is read at run time.
"""

import torch
from PIL import Image

import tilewright as tw
from tilewright.harness import Case, Input, Output, allclose, main

NEAR, FAR, MAX_STEPS, PROBE = 1e-3, 12.0, 96, 0.02
LIGHT = (-0.48, 0.64, -0.6)
SKY = (0.62, 0.76, 0.92)
# A row is a shape's kind, its centre, its size and its colour.
SCENE = (
    (0, 0.0, -1.0, 0.0, 0.0, 0.85, 0.82, 0.75),
    (1, -0.2, 0.0, 5.0, 1.0, 0.9, 0.25, 0.2),
    (2, 1.5, -0.75, 3.8, 0.7, 0.2, 0.5, 0.9),
    (1, -1.5, -0.6, 3.6, 0.4, 0.95, 0.75, 0.2),
)


@tw.inline
def survey(scene: tw.Tensor, px: tw.Tile, py: tw.Tile, pz: tw.Tile) -> tuple[tw.Tile, tw.Tile]:
    """How far each point is from the nearest shape, and which shape that is."""
    least, nearest = tw.zeros_like(px) + tw.inf, tw.zeros(px.shape, tw.int32)
    for i in range(scene.shape[0]):
        x, y, z, size = px - scene[i, 1], py - scene[i, 2], pz - scene[i, 3], scene[i, 4]
        match int(scene[i, 0]):
            case 0:  # a floor
                distance = y
            case 1:  # a ball
                distance = tw.sqrt(x * x + y * y + z * z) - size
            case _:  # a ring
                distance = tw.sqrt((tw.sqrt(x * x + z * z) - size) ** 2 + y * y) - size / 3
        least, nearest = tw.minimum(least, distance), tw.where(distance < least, i, nearest)
    return least, nearest


@tw.inline
def moving(gap: tw.Tile, depth: tw.Tile) -> tw.Tile:
    return (gap > NEAR) & (depth < FAR)


@tw.jit
def ray_march(scene: tw.Tensor, image: tw.Tensor) -> None:
    H, W, _ = image.shape
    for rows, columns in tw.parallel((H, W), (16, 32)):
        depth, steps = tw.zeros((rows, columns)), 0
        u, v = (columns.indices()[None, :] - W / 2) / H, (H / 2 - rows.indices()[:, None]) / H
        dz = tw.rsqrt(u * u + v * v + 1)
        dx, dy = u * dz, v * dz
        gap, shape = survey(scene, dx * depth, dy * depth, dz * depth)
        while steps < MAX_STEPS and moving(gap, depth).any():
            depth, steps = tw.where(moving(gap, depth), depth + gap, depth), steps + 1
            gap, shape = survey(scene, dx * depth, dy * depth, dz * depth)
        # A surface faces the light as far as a step towards the light leads away from it.
        lit, _ = survey(scene, *[d * depth + PROBE * to for d, to in zip((dx, dy, dz), LIGHT, strict=True)])
        shade = 0.25 + 0.75 * tw.clip((lit - gap) / PROBE, 0, 1)
        haze = tw.minimum(depth / FAR, 1) ** 2
        for channel in tw.unroll(range(3)):
            colour = scene[shape, 5 + channel] * shade * (1 - haze) + SKY[channel] * haze
            image[rows, columns, channel] = tw.round(255 * colour)


def golden(scene: torch.Tensor, H: int, W: int) -> torch.Tensor:
    kinds, centres, sizes, colours = scene[:, 0], scene[:, 1:4], scene[:, 4], scene[:, 5:]

    def nearest(points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, y, z = (points[..., None, :] - centres).unbind(-1)
        ball, ring = x.hypot(z).hypot(y) - sizes, (x.hypot(z) - sizes).hypot(y) - sizes / 3
        return torch.where(kinds == 0, y, torch.where(kinds == 1, ball, ring)).min(-1)

    rows, columns = (torch.arange(n, dtype=scene.dtype, device=scene.device) for n in (H, W))
    v, u = torch.meshgrid((H / 2 - rows) / H, (columns - W / 2) / H, indexing="ij")
    rays = torch.nn.functional.normalize(torch.stack([u, v, torch.ones_like(u)], -1), dim=-1)
    depth = torch.zeros_like(u)
    for _ in range(MAX_STEPS):
        gap, _ = nearest(rays * depth[..., None])
        depth = depth + gap * moving(gap, depth)
    points = rays * depth[..., None]
    gap, shape = nearest(points)
    lit, _ = nearest(torch.stack([points[..., i] + PROBE * to for i, to in enumerate(LIGHT)], -1))
    shade, haze = 0.25 + 0.75 * ((lit - gap) / PROBE).clamp(0, 1), (depth / FAR).clamp(max=1) ** 2
    channels = [colours[shape, i] * shade * (1 - haze) + sky * haze for i, sky in enumerate(SKY)]
    return (255 * torch.stack(channels, -1)).round()


def case(large: bool) -> Case:
    H, W = (480, 720) if large else (120, 180)
    arguments = {
        "scene": Input((len(SCENE), 8), init=torch.tensor(SCENE)),
        # A ray that grazes an edge may hit in float32 and miss in float64.
        "image": Output((H, W, 3), torch.uint8, compare=allclose(atol=1, outliers=2e-4, bound=255)),
    }
    return Case(ray_march, arguments, golden=lambda scene: golden(scene, H, W))


if __name__ == "__main__":
    Image.fromarray(main(case)["image"].numpy()).save("ray_march.png")
    print("saved ray_march.png")
