"""Setting up a comparison by a case's rules."""

from collections.abc import Iterable, Mapping

from equiv.backends.named import NamedBackend
from equiv.case import Case
from equiv.compare import Comparison, resolve
from equiv.pairing.names import is_ignored, require_matches
from equiv.records.arithmetic import Arithmetic
from equiv.records.errors import suggest
from equiv.records.results import Role
from equiv.stream.recording import Recording


def roles_of(outputs: Iterable[str], state: Iterable[str]) -> dict[str, Role]:
    return {**dict.fromkeys(outputs, "output"), **dict.fromkeys(state, "state")}


def compared_roles(case: Case, entry: NamedBackend, roles: Mapping[str, Role]) -> dict[str, Role]:
    """Those of the tensors that this backend does not ignore."""
    compared = {name: role for name, role in roles.items() if not is_ignored(entry.target, name)}
    if not compared:
        raise case.mistake(("backends", entry.name, "ignore"), "this leaves nothing to compare; ignore less")
    return compared


def comparison_for(
    case: Case, entry: NamedBackend, roles: Mapping[str, Role], steps: int, arithmetic: Arithmetic = "ieee"
) -> Comparison:
    """Of the tensors that this backend does not ignore, each under the tolerance that holds for it there."""
    compared = compared_roles(case, entry, roles)
    tolerances = resolve(compared, case.tolerance, entry.target.tolerance)
    return Comparison(compared, tolerances, entry.target.float_precision, steps, case.valid, case.allow_nan, arithmetic)


def check_tensor_names(case: Case, entry: NamedBackend, recording: Recording) -> None:
    """Refuse a name under `tolerance` or `valid` that no tensor has, which only a call to the model can tell."""
    results = [*recording.outputs, *recording.state]
    require_matches(case, ("tolerance",), case.tolerance, results)
    require_matches(case, ("backends", entry.name, "tolerance"), entry.target.tolerance, results)
    lengths = [*results, *case.inputs]
    for name, valid in case.valid.items():
        if name not in results:
            raise case.mistake(("valid", name), f"there is no tensor '{name}'. {suggest(name, results)}")
        if valid.length not in lengths:
            problem = f"there is no tensor '{valid.length}'. {suggest(valid.length, lengths)}"
            raise case.mistake(("valid", name, "length"), problem)
