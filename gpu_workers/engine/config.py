"""The scheduler's limits, and its counters."""

import sys
from dataclasses import dataclass

from gpu_workers.kv_cache.spec import BLOCK_SIZE, blocks_for

# The logit rows that prompt logprobs and draft tokens may add to `max_num_seqs`. It bounds their memory.
MAX_EXTRA_LOGITS = 128


@dataclass(frozen=True)
class SchedulerConfig:
    num_blocks: int
    max_model_len: int
    max_num_batched_tokens: int
    # Sequences in one step. More than this may hold blocks, and then take turns.
    max_num_seqs: int
    # Prompt tokens in a step that also decodes; or one for each decoding sequence, if that is more.
    max_prefill_tokens: int = sys.maxsize
    # The most draft tokens for one sequence, and the number of tokens up to which drafts may fill a step.
    num_speculative_tokens: int = 0
    max_speculative_batch_tokens: int = 0
    # Tokens of context that one request's decoding rows may attend to in a step that others wait for.
    max_context_tokens_per_request: int = 1 << 20
    # Past this position attention is most of a prompt token's work, so a step takes fewer, in proportion.
    plain_prefill_depth: int = sys.maxsize
    # A model has window blocks, or slots for recurrent states, or neither.
    sliding_window: int = 0
    num_window_blocks: int = 0
    num_state_slots: int = 0
    # Adapters in memory at once.
    max_loras: int = 32

    @property
    def max_num_logits(self) -> int:
        return min(self.max_num_batched_tokens, self.max_num_seqs + MAX_EXTRA_LOGITS)

    @property
    def max_sequence_tokens(self) -> int:
        num_blocks = self.num_blocks
        if self.sliding_window and self.num_window_blocks < self.max_window_blocks:
            num_blocks = min(num_blocks, self.num_window_blocks)
        return min(self.max_model_len, num_blocks * BLOCK_SIZE)

    @property
    def max_window_blocks(self) -> int:
        """The most that one sequence holds: what the longest chunk can see, and its next token's."""
        return blocks_for(self.sliding_window + self.max_num_batched_tokens) + 1


@dataclass
class SchedulerStats:
    preemptions: int = 0
    # Tokens of admitted sequences, and how many of those the prefix cache had.
    admitted_tokens: int = 0
    cached_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    # In the blocks that it took over from a dead worker.
    adopted_tokens: int = 0
