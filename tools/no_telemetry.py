"""Import this before any runtime: some report their use unless they are told not to."""

import os
import sys

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
