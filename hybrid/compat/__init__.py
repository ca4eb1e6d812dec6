"""TVM's, AKG's and MindSpore's names, and TVM's built modules. No import is redirected until `install`."""

__all__ = ["install", "uninstall"]


def install() -> None:
    """Makes `import tvm`, `import akg` and `import mindspore` resolve to hybrid.

    It may be called again. A real package that is installed but not yet imported is hidden.
    """
    from hybrid.compat.importer import IMPORTER  # `hybrid.build` lives in this package too, and has no need of it

    IMPORTER.install()


def uninstall() -> None:
    """Later imports find the real packages, if there are any. What has been imported already keeps working."""
    from hybrid.compat.importer import IMPORTER

    IMPORTER.uninstall()
