"""Run JupyterLab on loopback, with its own folders and nothing that calls out."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time

SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"adaptive-theme": True},  # follows the browser's
    "docmanager-extension/plugin": {"autosave": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # lays out cells that are off screen
}
OPTIONS = [
    "--no-browser",
    "--ServerApp.ip=127.0.0.1",
    "--ServerApp.allow_root=True",
    "--ServerApp.terminals_enabled=False",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.news_url=None",
    "--LabApp.extension_manager=readonly",
]
FOLDERS = {
    "JUPYTER_CONFIG_DIR": "config",
    "JUPYTER_DATA_DIR": "data",
    "JUPYTER_RUNTIME_DIR": "runtime",
    "JUPYTERLAB_SETTINGS_DIR": "settings",
    "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
    "IPYTHONDIR": "ipython",
}


def environment(home):
    return os.environ | {name: str(home / folder) for name, folder in FOLDERS.items()}


def trust(home, notebook):
    command = [sys.executable, "-c", "from nbformat.sign import main; main()", notebook]
    subprocess.run(command, env=environment(home), check=True, capture_output=True)


@contextlib.contextmanager
def serving(home, notebooks):
    """Gives a function from a notebook's name to its address."""
    for plugin, values in SETTINGS.items():
        file = home / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    token, log = secrets.token_hex(), home / "server.log"
    command = [sys.executable, "-m", "jupyterlab", *OPTIONS, f"--ServerApp.root_dir={notebooks}"]
    env = environment(home) | {"JUPYTER_TOKEN": token}
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=env, stdout=output, stderr=output) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while "is running at" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            (about,) = (home / "runtime").glob("jpserver-*.json")
            url = json.loads(about.read_text())["url"]
            yield lambda name: f"{url}lab/tree/{name}?reset&token={token}"
        finally:
            server.kill()  # its own shutdown can hang on a thread; the kernels end when it does
