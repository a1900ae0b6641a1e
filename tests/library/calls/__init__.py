"""The catalogue's calls, a family to a file. `ON_HOPPER` holds those that sm_80 must refuse.

Sizes fill no tile. On a chip of four multiprocessors, rings wrap and persistent loops take a second tile.
"""
