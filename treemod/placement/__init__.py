"""Where arrays live and in what form: devices, dtypes, meta, sharding and mixed precision.

`to`, `shard` and a constructor's `device=` and `dtype=` each do two things, in `moving.py`. They
move or cast the arrays that exist. They also *declare* the device or dtype in each module's flags,
so that arrays which are made later, by `init` or `tm.load`, go there too: see `declared.py`.
"""
