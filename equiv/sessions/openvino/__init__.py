"""Running a model in OpenVINO. Import this package before `openvino`, which reports every import to its vendor."""

import sys

# Without this package OpenVINO uses a stub of its own. Only recent versions have a switch.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
