"""Save a tree's leaves to a safetensors file, and load them back, by path.

A checkpoint is a set of entries, each of which is one array with a name. `saving` writes them, as
`format` describes. `loading` reads them in three steps:

- `files` or `mappings` lists the entries of the source, without reading their arrays.
- `matching` decides which leaf each entry fills, and `peft` checks an adapter against its config.
- `filling` reads the arrays one at a time, and puts each on its device.
"""
