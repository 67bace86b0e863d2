"""Where arrays live and how they are stored: devices, dtypes, meta, sharding and autocast."""
