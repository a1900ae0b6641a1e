"""`tilewright bench`."""

import typer

from tilewright.cli.bench import everything, hosts, layers, products
from tilewright.cli.bench.shared import WithBareTimeline

app = typer.Typer(help="Verify kernels, then time them beside their peers.", no_args_is_help=True)
app.command("all")(everything.command)
app.command(cls=WithBareTimeline)(products.matmul)
app.command()(products.sustained)
app.command()(products.dense)
app.command()(products.sparse)
app.command()(products.blockscale)
app.command()(products.grouped)
app.command(cls=WithBareTimeline)(layers.rows)
app.command(cls=WithBareTimeline)(layers.attention)
app.command()(layers.topk)
app.command()(layers.moe)
app.command()(layers.lowbit)
app.command()(layers.decode)
app.command()(hosts.launch)
app.command()(hosts.host)
app.command("cpu")(hosts.on_cpu)
