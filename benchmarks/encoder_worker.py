"""For encoders.py: run one model through sentence-transformers on one runtime, for each line of the input."""

import importlib.util
import json
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

if importlib.util.find_spec("openvino_telemetry"):
    sys.exit("OpenVINO would send telemetry: pip uninstall openvino-telemetry from its environment")

import sentence_transformers as st
import torch

kind, name, runtime, exports, threads = sys.argv[1:]
Model, folder = st.SentenceTransformer if kind == "embed" else st.CrossEncoder, Path(exports, kind)
backend, _, variant = runtime.partition(" ")
torch.set_num_threads(int(threads))


def calibration_set(tokenizer):
    """For OpenVINO's int8 activations: pieces of Python's help text."""
    texts = [text[:1500] for text in topics.values()][:32]
    inputs = [(text,) if kind == "embed" else (text[100:150], text) for text in texts]
    return [tokenizer(*parts, truncation=True) for parts in inputs]


def exported():
    """The name of the variant's file, which is made if it is not there."""
    plain = {"onnx": "onnx/model.onnx", "openvino": "openvino/openvino_model.xml"}[backend]
    if not (folder / plain).exists():
        Model(name, model_kwargs={"torch_dtype": "float32"}).save_pretrained(str(folder))
        Model(str(folder), backend=backend).save_pretrained(str(folder))
    suffix = variant.replace(" ", "_")
    file = plain.replace("model.", f"model_{suffix}.") if variant else plain
    if (folder / file).exists():
        return file
    model = Model(str(folder), backend=backend, model_kwargs={"file_name": plain})
    if variant == "O3":
        st.export_optimized_onnx_model(model, "O3", str(folder), file_suffix=suffix)
    elif backend == "onnx":
        has_vnni = "avx512_vnni" in Path("/proc/cpuinfo").read_text()
        st.export_dynamic_quantized_onnx_model(
            model, "avx512_vnni" if has_vnni else "avx2", str(folder), file_suffix=suffix
        )
    else:
        import nncf
        import numpy as np
        import openvino

        graph = openvino.Core().read_model(folder / plain)
        if variant == "int8":
            names = [port.any_name for port in graph.inputs]
            rows = [{key: np.array([row[key]]) for key in names} for row in calibration_set(model.tokenizer)]
            graph = nncf.quantize(
                graph, nncf.Dataset(rows), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(rows)
            )
        else:
            graph = nncf.compress_weights(graph)
        openvino.save_model(graph, folder / file)
    return file


def loaded():
    if backend == "twinyoke":
        return Model(name, trust_remote_code=True)
    if backend == "torch":
        return Model(name, model_kwargs={"torch_dtype": "float32"})
    options = {"file_name": exported()}
    if backend == "onnx":
        import onnxruntime

        options["session_options"] = onnxruntime.SessionOptions()
        options["session_options"].intra_op_num_threads = int(threads)
    else:
        options["ov_config"] = {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": "YES"}
    return Model(str(folder), backend=backend, model_kwargs=options)


model = loaded()
for line in sys.stdin:
    inputs, batch_size = json.loads(line)
    start = time.perf_counter()
    results = (model.encode if kind == "embed" else model.predict)(
        inputs, batch_size=batch_size, show_progress_bar=False
    )
    print("RESULT", json.dumps([time.perf_counter() - start, results.tolist()]), flush=True)
