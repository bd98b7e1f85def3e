"""Perplexity, and KL divergence from the unquantized model: ours and llama.cpp's, on the same GGUF files.

python -m benchmarks.accuracy --llama-perplexity PROGRAM [--chunks N] MODEL FILE.gguf ...

MODEL is what the files were made from. Transformers runs it in float32, and we run it with each --quantize.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy
import torch
import transformers

from gpu_workers.batch import Batch
from gpu_workers.kv_cache.spec import blocks_for
from gpu_workers.loading import load_model
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings

CONTEXT = 512
# As in llama-perplexity, the first half of a chunk is only context.
FIRST_SCORED = CONTEXT // 2
# It saves no logprob that is further below the best than this, so all are cut off there.
LOGPROB_RANGE = 16


def run_llama_cpp(program: str, file: str, num_chunks: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Its tokens, as [chunk, position], and its logprobs of the scored positions."""
    with tempfile.TemporaryDirectory() as folder:
        text, saved = Path(folder, "text"), Path(folder, "logits")
        text.write_text(" ".join(" ".join(topics.values()).split()))
        options = f"-c {CONTEXT} -b {CONTEXT} --chunks {num_chunks} --no-warmup".split()
        # Batches this small stay on its own kernels, where larger ones might go to a BLAS library.
        command = [
            program,
            "-m",
            file,
            "-f",
            str(text),
            *options,
            "-ub",
            "16",
            "--save-all-logits",
            str(saved),
        ]
        subprocess.run(command, check=True, capture_output=True)
        content = numpy.fromfile(saved, numpy.uint8)
    _, vocab_size, num_chunks = content[8:20].view(numpy.int32)
    tokens_end = 20 + 4 * CONTEXT * num_chunks
    tokens = content[20:tokens_end].view(numpy.int32).reshape(num_chunks, CONTEXT)
    rows = content[tokens_end:].view(numpy.uint16).reshape(num_chunks, CONTEXT - 1 - FIRST_SCORED, -1)
    scale, least = numpy.split(rows[..., :4].copy().view(numpy.float32), 2, axis=-1)
    return torch.tensor(tokens).long(), torch.tensor(rows[..., 4 : 4 + vocab_size] * scale + least)


def run_tokenline(model: str, tokens: torch.Tensor, quantize: str | None = None) -> Iterator[torch.Tensor]:
    settings = Settings(model=model, quantize=quantize, kv_cache_tokens=2 * CONTEXT, device="cpu")
    runner = load_model(ModelFiles(model), settings)
    for chunk in tokens.tolist():
        logits = []
        for start in range(0, CONTEXT, 32):
            batch = Batch()
            batch.add_chunk(chunk[start : start + 32], start, list(range(blocks_for(CONTEXT))), num_logits=32)
            runner.forward(batch)
            logits.append(runner.executor.logits().clone())
        yield torch.cat(logits)[FIRST_SCORED:-1]


def cut_off(logits: torch.Tensor) -> torch.Tensor:
    return logits.maximum(logits.amax(-1, keepdim=True) - LOGPROB_RANGE).log_softmax(-1)


def report(
    name: str, logits: Iterable[torch.Tensor], expected: list[torch.Tensor], tokens: torch.Tensor
) -> None:
    losses, divergences = [], []
    for got, wanted, chunk in zip(map(cut_off, logits), expected, tokens, strict=True):
        losses.append(-got.gather(1, chunk[FIRST_SCORED + 1 :, None]))
        divergences.append((wanted.exp() * (wanted - got)).sum(1))
    divergence = torch.cat(divergences)
    standard_error = divergence.std() / len(divergence) ** 0.5
    perplexity = torch.cat(losses).mean().exp()
    print(
        f"{name}: perplexity {perplexity:.3f}, KL {divergence.mean():.4f} ± {standard_error:.4f}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--llama-perplexity", required=True)
    parser.add_argument("--chunks", type=int, default=8)
    flags = parser.parse_args()
    expected: list[torch.Tensor] = []
    for file in flags.files:
        tokens, theirs = run_llama_cpp(flags.llama_perplexity, file, flags.chunks)
        if not expected:
            oracle = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
            with torch.no_grad():
                expected = [cut_off(oracle(chunk[None]).logits[0, FIRST_SCORED:-1]) for chunk in tokens]
            del oracle
            report("Transformers", expected, expected, tokens)
            for quantize in (None, "int8", "int4"):
                report(
                    f"Tokenline, {quantize or 'bf16'}",
                    run_tokenline(flags.model, tokens, quantize),
                    expected,
                    tokens,
                )
        report(f"llama.cpp, {Path(file).name}", theirs, expected, tokens)
        report(f"Tokenline, {Path(file).name}", run_tokenline(file, tokens), expected, tokens)


if __name__ == "__main__":
    main()
