"""Count what XLA compiles."""

import contextlib

import jax


@contextlib.contextmanager
def compilations():
    """Collects one entry for each program that XLA compiles."""
    seen = []

    def listen(event, _seconds, **_):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
