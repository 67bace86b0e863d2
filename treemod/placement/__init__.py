"""Where arrays live and in what form: devices, dtypes, meta, sharding, autocast and pickles."""
