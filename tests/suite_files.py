"""Small problems and solutions in the layouts of SOL-ExecBench, FlashInfer Trace and KernelBench-Hard."""

import json
from textwrap import dedent

from texts import HEADER, model

REFERENCE = "import torch\n\ndef run(x, gain, shift):\n    return x * gain + shift\n"
DEFINITION = {
    "name": "scale_rows",
    "op_type": "affine",
    "axes": {
        "rows": {"type": "var"},
        "half": {"type": "const", "value": 8},
        "width": {"type": "expr", "expression": "half * 2"},
    },
    "inputs": {
        "x": {"shape": ["rows", "width"], "dtype": "float32"},
        "gain": {"shape": ["width"], "dtype": "float32"},
        "shift": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"y": {"shape": ["rows", "width"], "dtype": "float32"}},
    "reference": REFERENCE,
}
FROM_A_FILE = {"type": "safetensors", "path": "blob/gain.safetensors", "tensor_key": "gain"}
SHAPED = (
    HEADER
    + model("Model", "return x @ self.weight", "self.weight = nn.Parameter(torch.randn(width, 8))", "x", "width")
    + "ROWS, WIDTH = 1, 1\n"
    + "def get_inputs():\n    torch.manual_seed(0)\n    return [torch.randn(ROWS, WIDTH)]\n"
    + "def get_init_inputs():\n    return [WIDTH]\n"
)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    return path


def workload(rows, **inputs):
    return {"uuid": f"u{rows}", "axes": {"rows": rows}, "inputs": {"shift": {"type": "scalar", "value": 0.5}} | inputs}


def sol_execbench(folder, *workloads, **changes):
    write(folder / "workload.jsonl", "\n".join(map(json.dumps, workloads or [workload(12)])))
    return write(folder / "definition.json", DEFINITION | changes)


def flashinfer(root, *workloads, **changes):
    definition = DEFINITION | changes
    name = definition["name"]
    lines = ({"definition": name, "solution": None, "workload": one} for one in workloads or [workload(12)])
    write(root / "workloads" / "affine" / f"{name}.jsonl", "\n".join(map(json.dumps, lines)))
    return write(root / "definitions" / "affine" / f"{name}.json", definition)


def json_solution(name="mine", sources=REFERENCE, **spec):
    sources = {"main.py": sources} if isinstance(sources, str) else sources
    dialect = {} if "language" in spec else {"languages": ["pytorch"]}
    return {
        "name": name,
        "definition": "scale_rows",
        "author": "me",
        "spec": dialect | {"entry_point": f"{next(iter(sources))}::run", "destination_passing_style": False} | spec,
        "sources": [{"path": path, "content": text and dedent(text)} for path, text in sources.items()],
    }


def hard(folder, shapes='[{"rows": 12, "width": 16}, {"rows": 5, "width": 24}]'):
    write(folder / "shapes.py", f"SHAPES = {shapes}\n")
    write(folder / "problem.yaml", "tolerance:\n  torch.float32: 5e-2\nforbidden:\n  - torch.matmul\n")
    return write(folder / "reference.py", SHAPED)


def save_gain(folder, values):
    import numpy as np
    from safetensors.numpy import save_file

    (folder / "blob").mkdir(parents=True, exist_ok=True)
    save_file({"gain": np.array(values, dtype=np.float32)}, folder / FROM_A_FILE["path"])
