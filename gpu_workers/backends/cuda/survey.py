"""Finds what a model's forward pass will ask of its inputs, by walking it with operations that do nothing."""

from collections.abc import Callable

from gpu_workers.backends.cuda.attention_plan import AttentionKind
from gpu_workers.backends.cuda.weights import CudaLinear
from gpu_workers.backends.interface import Forward
from gpu_workers.kv_cache.spec import KVCacheSpec
from gpu_workers.layers.lora import LoraSite, ModuleOutputs
from gpu_workers.layers.operations import AttentionSpec


class ModelSurvey:
    def __init__(self, forward: Forward, cache_spec: KVCacheSpec) -> None:
        self._cache_spec = cache_spec
        # An ordered set.
        self.attention_kinds: dict[AttentionKind, None] = {}
        self.lora_sites: list[LoraSite] = []
        # By CudaLinear, or by an embedding's module.
        self.lora_site_indices: dict[CudaLinear | str, int] = {}
        forward(self)

    def kind_of(self, spec: AttentionSpec) -> AttentionKind:
        in_window_blocks = self._cache_spec.layers[spec.cache_index].in_window_blocks
        queries_per_kv = spec.num_heads // spec.num_kv_heads
        return AttentionKind(
            spec.num_kv_heads, queries_per_kv, spec.head_dim, spec.sliding_window, in_window_blocks
        )

    def attention(self, qkv: object, spec: AttentionSpec) -> object:
        if spec.num_kv_heads:
            self.attention_kinds[self.kind_of(spec)] = None
        return self

    def linear(self, rows: object, weight: CudaLinear, residual: object = None) -> object:
        if weight.origins and weight.num_outputs:
            self._add_site(weight, LoraSite(weight.origins, is_embedding=False))
        return self

    def embed(
        self,
        table: CudaLinear,
        shard: range,
        by_position: bool = False,
        residual: object = None,
        module: str = "",
    ) -> object:
        if module and shard:
            self._add_site(module, LoraSite(((ModuleOutputs(module, shard),),), is_embedding=True))
        return self

    def __getattr__(self, operation: str) -> Callable[..., object]:
        return lambda *arguments, **options: self

    def _add_site(self, key: CudaLinear | str, site: LoraSite) -> None:
        self.lora_site_indices[key] = len(self.lora_sites)
        self.lora_sites.append(site)
