"""The `lightning-ddpx` command. No other package imports Hydra."""

from lightning_ddpx.dependencies import require

__all__ = ["main"]


def main() -> None:
    """Run `lightning-ddpx` with the overrides in `sys.argv`."""
    try:  # all at once, since a run would miss some of them only at its end
        require("The lightning-ddpx command", "hydra", "matplotlib", "polars", "sklearn", "threadpoolctl")
    except ModuleNotFoundError as error:
        raise SystemExit(str(error)) from None
    from lightning_ddpx.cli import app

    app.main()
