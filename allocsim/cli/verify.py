import typer

from allocsim import verification
from allocsim.cli import common
from allocsim.reports.verify import report


def verify(
    trace: common.TraceArgument,
    conf: common.ConfOption = None,
    torch: common.TorchOption = None,
    device: common.DeviceOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Prove the model on your own snapshot.

    The model chooses every block and segment size, given only the driver's recorded addresses.
    Each choice is compared with the recording's, and the first difference is shown.

    \b
    Example:
      allocsim verify snapshot.pickle
    """
    result = verification.verify(
        common.load_with_progress(trace), conf=conf, torch=torch, device=device
    )
    if as_json:
        common.print_json(result.to_dict())
    else:
        common.print_lines(report(result))
    raise typer.Exit(0 if result.exact else 1)
