"""The configuration of `make lab`.

On opening a notebook, JupyterLab writes the kernel's version of Python into it, and so marks it as changed
unless that version is there already. We hand it each notebook with the version that is running.
"""

from platform import python_version
from typing import Any

from jupyter_server.services.contents.largefilemanager import AsyncLargeFileManager


class Contents(AsyncLargeFileManager):
    async def get(self, *arguments: Any, **options: Any) -> Any:
        model = await super().get(*arguments, **options)
        if model["type"] == "notebook" and model["content"]:
            model["content"]["metadata"].get("language_info", {})["version"] = python_version()
        return model


c.ServerApp.contents_manager_class = Contents  # noqa: F821  Jupyter supplies `c`.
