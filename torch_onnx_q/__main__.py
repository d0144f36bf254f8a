from torch_onnx_q._cli import main

if __name__ == "__main__":
    raise SystemExit(main())
