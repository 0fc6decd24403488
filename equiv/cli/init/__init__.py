"""Write a first case for a model, learning from the model whatever the flags do not say."""

import os
import re
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

import equiv
from equiv.case import Application, Case, Model, Tensor, document, is_case_file, load_case
from equiv.case.fields import Symbol
from equiv.case.messages import explain
from equiv.cli.init import application, writing
from equiv.cli.init.findings import Findings, Hints
from equiv.records.application import RESULT
from equiv.records.errors import EquivError
from equiv.records.spec import Spec
from equiv.report import terminal
from equiv.report.wording import printable
from equiv.workers import TORCH_IMPORTS, Surroundings, Worker

T = TypeVar("T")
SpecT = TypeVar("SpecT", bound=Spec)

CHUNKS = (16, 64, 512)
TIMEOUT_SECONDS = 600


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    shapes: dict[str, Any] = {"action": "append", "default": [], "metavar": "NAME=SHAPE"}
    add("model", help="file.py:name, package.module:name, or a TorchScript, .pt2 or ONNX file")
    add("--input", **shapes, help="such as x=1,time,80 or ids=1,time:int64 or 'rate={constant: 8000}' (repeatable)")
    add("--state", **shapes, help="an argument that is carried from step to step, such as h=2,1,64 (repeatable)")
    add("--arg", action="append", default=[], metavar="NAME=VALUE", help="passed to the class or function (repeatable)")
    add("--onnx", type=Path, metavar="FILE", help="your export of the model, which the case then checks")
    add("--weights", type=Path, metavar="FILE", help="a checkpoint to load")
    add("--method", default="forward", help="the method that runs one step (default: forward)")
    add("--chunk", type=int, metavar="N", help=f"frames in a step (default: the first of {CHUNKS} that runs)")
    add("--run", metavar="FUNCTION", help="file.py:name of a function of (model, sample), to check a whole application")
    add("--samples", nargs="+", metavar="FILE", help="for --run: files, or file.py:name of a function that yields them")
    add("-o", "--output", type=Path, metavar="FILE", help="default: cases/<name>.case.yaml")
    add("--force", action="store_true", help="overwrite existing files")


def run(options: Namespace) -> None:
    chunks = CHUNKS if options.chunk is None else (options.chunk,)
    if options.onnx and not options.onnx.is_file():
        raise EquivError(f"--onnx: there is no file {options.onnx}")
    onnx = options.onnx and options.onnx.absolute()
    hints = Hints(_tensors(options.input, "--input"), _tensors(options.state, "--state"), chunks, onnx)
    keys = {
        "model": _model(options),
        "inputs": {"x": {"shape": ["time"]}},  # A stand-in, as a model is built from a case.
        "schedules": {"first": {"chunk": chunks[0], "steps": 1}},
    }
    outline = _validated(Case, keys, "")
    path = options.output or Path("cases", f"{_file_stem(outline)}.case.yaml")
    if not is_case_file(path):
        raise EquivError(f"pytest would not collect {path}; end its name with .case.yaml")
    _refuse_existing([path], options.force)

    print(printable(f"Building {options.model} and trying it out. A large model takes a minute or two."), flush=True)
    if options.run or options.samples:
        _write_application(path, outline.model, options.run, options.samples)
        return
    try:
        findings = _in_a_worker(partial(_study, outline, hints))
    except EquivError:
        if (source := _in_a_worker(partial(_source_to_run, outline, hints))) is None:
            raise
        beside = path.with_name(f"{path.name.partition('.')[0]}_run.py")
        _refuse_existing([beside], options.force)
        _write({beside: source})
        print(printable(f"Its cache is an object, so it is checked as an application.\nWrote {beside}:\n\n{source}"))
        _write_application(path, outline.model, f"{beside}:run", [f"{beside}:samples"])
        return
    files = writing.files(path, outline.model, findings)
    _refuse_existing(list(files), options.force)
    _write(files)
    if findings.artifact:  # Only the case that is written gives every tensor its name.
        written = load_case(path)
        assert isinstance(written, Case)
        names = _in_a_worker(partial(_names_in, written, findings.artifact))
        _write(files := writing.files(path, outline.model, replace(findings, names=names)))
    for file, text in files.items():
        print(printable(f"Wrote {file}:\n\n{text}"), flush=True)
    if findings.left_out:
        print(printable(f"warning: {writing.left_out(findings)}"))
    _try_out(path)
    _say_what_follows(path, "shapes")


def _write_application(path: Path, model: Model, function: str | None, samples: Sequence[str] | None) -> None:
    if not (function and samples):
        raise EquivError("--run and --samples go together, as in --run app.py:transcribe --samples 'recordings/*.wav'")
    keys = {
        "model": {key: value for key, value in model if key not in ("method", "reset")},
        "run": function,
        "samples": samples if samples[1:] else samples[0],
        "parts": ["forward"],  # A stand-in, until a run suggests them.
    }
    outline = _validated(Application, keys, "")
    parts = _in_a_worker(partial(_parts_of, outline))
    text = application.case_text(path.parent, outline, samples, parts)
    _write({path: text})
    print(printable(f"Wrote {path}:\n\n{text}"), flush=True)
    if not (result := equiv.check(load_case(path), "torch", RESULT)).passed:
        raise EquivError(f"{path} is written, but does not pass until you edit it:\n{terminal.failure(result)}")
    _say_what_follows(path, "parts")


def _say_what_follows(path: Path, found: str) -> None:
    quoted = f'"{path}"' if os.name == "nt" else shlex.quote(str(path))
    print(f"The model runs. See that the {found} are the ones you ship, then store its outputs and check the backends:")
    print(printable(f"  pytest {quoted} --equiv-update"))


def _source_to_run(outline: Case, hints: Hints) -> str | None:
    from equiv.cli.init.parts import way_to_run  # Only the worker imports torch.

    way = way_to_run(outline, hints)
    return way.source() if way else None


def _parts_of(outline: Application) -> list[str]:
    from equiv.cli.init.parts import suggest_parts  # Only the worker imports torch.

    return suggest_parts(outline)


def _in_a_worker(work: Callable[[], T]) -> T:
    with closing(Worker(TORCH_IMPORTS, Surroundings.current())) as worker:
        return worker.call(work, "reference", TIMEOUT_SECONDS, lambda _: None)


def _write(files: dict[Path, str]) -> None:
    for file, text in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8", newline="\n")


def _names_in(case: Case, artifact: Path) -> dict[str, str]:
    from equiv.cli.init.own_file import names_in  # Only the worker imports torch.

    return names_in(case, artifact)


def _study(outline: Case, hints: Hints) -> Findings:
    from equiv.cli.init.study import study  # Only the worker imports torch.

    return study(outline, hints)


def _try_out(path: Path) -> None:
    case = load_case(path)
    assert isinstance(case, Case)
    warnings: dict[str, None] = {}
    for schedule in case.schedules:
        result = equiv.check(case, "torch", schedule)
        if not result.passed:
            raise EquivError(f"{path} is written, but does not pass until you edit it:\n{terminal.failure(result)}")
        warnings |= dict.fromkeys(result.warnings)
    for name in (name for name, target in case.backends.items() if target.artifact):
        for schedule in case.schedules:
            result = equiv.check(case, name, schedule)
            warnings |= dict.fromkeys(result.warnings)
            if result.failed:
                is_seeded = not (case.model.weights or case.model.file)
                hint = "\nIf it was exported from a checkpoint, give that with --weights." if is_seeded else ""
                print(printable(f"The file fails on '{schedule}':\n{terminal.failure(result)}{hint}"))
                break
    for warning in warnings:
        print(printable(f"warning: {warning}"))


def _model(options: Namespace) -> dict[str, Any]:
    origin = "factory" if ":" in os.path.splitdrive(options.model)[1] or options.model.endswith(".py") else "file"
    arguments = {name: _yaml(text, "--arg") for name, text in _pairs(options.arg, "--arg").items()}
    return {origin: options.model, "args": arguments, "weights": options.weights, "method": options.method}


def _file_stem(outline: Case) -> str:
    factory, file = outline.model.factory, outline.model.file
    name = factory.name if isinstance(factory, Symbol) else Path(str(file)).stem
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|\W", "_", name).lower()


def _refuse_existing(paths: Sequence[Path], force: bool) -> None:
    for path in paths:
        if path.exists() and not force:
            raise EquivError(f"{path} already exists; choose another name with --output, or add --force")


def _pairs(flags: Sequence[str], flag: str) -> dict[str, str]:
    for text in flags:
        if not re.match(r"[\w./:-]+=", text):
            raise EquivError(f"{flag} {text}: start with the argument's name, as in {flag} x={text}")
    return {name: value for name, _, value in (text.partition("=") for text in flags)}


def _tensors(flags: Sequence[str], flag: str) -> dict[str, Tensor]:
    def keys(text: str) -> Any:
        if text.startswith("{"):
            return _yaml(text, flag)
        sizes, _, dtype = text.partition(":")
        return {"shape": re.findall(r"[^\s,\[\]()]+", sizes)} | ({"dtype": dtype} if dtype else {})

    return {name: _validated(Tensor, keys(text), f"{flag} {name}: ") for name, text in _pairs(flags, flag).items()}


def _yaml(text: str, flag: str) -> Any:
    try:
        return document.load(text)
    except yaml.YAMLError:
        raise EquivError(f"{flag}: {text} is not a YAML value; check its brackets and quotes") from None


def _validated(spec: type[SpecT], keys: Any, prefix: str) -> SpecT:
    try:
        return spec.model_validate(keys)
    except ValidationError as error:
        place, message = next(iter(explain(error, spec)))
        message = message.replace("the case file", "the current folder")
        raise EquivError(
            f"{prefix}{place[-1] if place and isinstance(place[-1], str) else 'value'}: {message}"
        ) from None
