"""An analysis says what is in a model, and what stands between it and ONNX."""

from torch_onnx_q._analysis._result import Analysis, from_conversion
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._conversion import Conversion
from torch_onnx_q._process._isolation import isolated
from torch_onnx_q._text._log import log_fallback


def analyze_request(request: Request, raising: tuple[type[Exception], ...] = ()) -> Analysis:
    conversion = Conversion(request)
    with isolated():
        try:
            conversion.capture()
            conversion.decompose()
            conversion.translate()
        except raising:
            raise
        except Exception as error:
            log_fallback("analyze reports the error")
            return from_conversion(conversion, error)
        return from_conversion(conversion, None)
