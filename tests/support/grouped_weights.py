"""Random weights in every form that a file format is read into."""

import random

import torch

from gpu_workers.layers.grouped_weight import GroupedWeight, PerGroup

_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_WIDE_TABLE = (-128, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 127)
_WHOLE_ROW = 1 << 20
_HALF, _BF16, _E4M3 = torch.float16, torch.bfloat16, torch.float8_e4m3fn


def _k_quant(bits, group_size, small_type, limit, **more):
    return {"bits": bits, "scales": [(_HALF, 256, 0), (small_type, group_size, limit)], **more}


# A level is (type, group size, the limit of its whole numbers). Without a limit it has small floats.
FORMS = {
    "Q4_0": {"bits": 4, "scales": [(_HALF, 32, 0)], "zero_point": 8},
    "Q4_1": {"bits": 4, "scales": [(_HALF, 32, 0)], "offsets": [(_HALF, 32, 0)]},
    "Q5_0": {"bits": 5, "scales": [(_HALF, 32, 0)], "zero_point": 16},
    "Q8_0": {"bits": 8, "scales": [(_HALF, 32, 0)], "zero_point": 128},
    "Q2_K": _k_quant(2, 16, torch.uint8, 16, offsets=[(_HALF, 256, 0), (torch.uint8, 16, 16)]),
    "Q3_K": _k_quant(3, 16, torch.int8, 32, zero_point=4),
    "Q4_K": _k_quant(4, 32, torch.uint8, 64, offsets=[(_HALF, 256, 0), (torch.uint8, 32, 64)]),
    "Q6_K": _k_quant(6, 16, torch.int8, 128, zero_point=32),
    "IQ4_XS": _k_quant(4, 32, torch.int8, 32, table=_WIDE_TABLE),
    "wide table by 16": {"bits": 4, "scales": [(_HALF, 16, 0)], "table": _WIDE_TABLE},
    "MXFP4": {"bits": 4, "scales": [(_BF16, 32, 0)], "table": _FP4},
    "NVFP4": {"bits": 4, "scales": [(_E4M3, 16, 16), (torch.float32, _WHOLE_ROW, 0)], "table": _FP4},
    "AWQ": {"bits": 4, "scales": [(_HALF, 128, 0)], "zero_point": (torch.uint8, 128, 16)},
    "act-order": {"bits": 4, "scales": [(_BF16, 64, 0)], "zero_point": 8, "is_reordered": True},
    "int4 by 16": {"bits": 4, "scales": [(_HALF, 16, 0)], "zero_point": (torch.uint8, 16, 16)},
    "int5 by 48": {"bits": 5, "scales": [(_HALF, 48, 0)], "zero_point": 16},
    "int8 by row": {
        "bits": 8,
        "scales": [(_BF16, _WHOLE_ROW, 0)],
        "zero_point": (torch.uint8, _WHOLE_ROW, 256),
    },
    "FP8 by block": {"bits": 8, "code_type": _E4M3, "scales": [(torch.float32, 128, 0)]},
    "FP8 e5m2": {"bits": 8, "code_type": torch.float8_e5m2, "scales": [(_HALF, _WHOLE_ROW, 0)]},
    "F16": {"bits": 16, "code_type": _HALF, "is_reordered": True},
}


def random_weight(form, num_outputs, num_inputs, seed=0):
    """Its values are about 0.1 in size."""
    spec, rng = FORMS[form], random.Random(seed)

    def integers(limit, width):
        random_bytes = bytearray(rng.randbytes(num_outputs * width + 1))
        return torch.frombuffer(random_bytes, dtype=torch.uint8)[1:].view(num_outputs, width).int() % limit

    code_type = spec.get("code_type")
    if code_type:
        # Small numbers are denormal in FP8.
        largest = 448 if "scales" in spec else 0.25
        codes = ((integers(256, num_inputs) - 128) ** 3 * (largest / 128**3)).to(code_type)
    else:
        largest = max(map(abs, spec.get("table", [1 << spec["bits"]])))
        codes = integers(1 << spec["bits"], num_inputs).to(torch.uint8)

    def level(dtype, group_size, limit, size=1.0):
        width = -(-num_inputs // group_size)
        if not limit:
            return PerGroup(((integers(256, width) - 128) * (size / 128)).to(dtype), group_size)
        is_signed = dtype == torch.int8
        numbers = integers(2 * limit, width) - limit if is_signed else integers(limit, width)
        return PerGroup(numbers.float().to(dtype), group_size)

    def levels(name, size):
        size /= max([1, *(limit for _, _, limit in spec.get(name, []))])
        return tuple(level(*one, size) for one in spec.get(name, []))

    zero_point = spec.get("zero_point", 0)
    order = sorted(range(num_inputs), key=lambda _: rng.random())
    return GroupedWeight(
        codes,
        spec["bits"],
        scales=levels("scales", 0.5 / largest),
        offsets=levels("offsets", 0.125),
        zero_point=zero_point if isinstance(zero_point, int) else level(*zero_point),
        table=spec.get("table"),
        input_order=torch.tensor(order) if spec.get("is_reordered") else None,
    )
