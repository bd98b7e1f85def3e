"""One job in the engine: its sequence groups, and which of their sequences run or wait."""

from gpu_workers.engine.sequence import Sequence
from gpu_workers.engine.sequence_factory import SequenceFactory
from gpu_workers.engine.sequence_group import BeamSearchGroup, SequenceGroup, SingleSequenceGroup


class Attempt:
    def __init__(self, name: str, factory: SequenceFactory, priority: int, background: bool) -> None:
        self.name = name
        self.job = factory.job
        self.grammar = factory.grammar
        self.priority = priority
        self.background = background
        # It gets no rows while its detokenizer is behind, or its adapter is not in memory.
        self.is_detokenizer_behind = False
        self.throttled = self.job.adapter is not None
        self.adapter_handle = 0
        # Of the prompts that have been prefilled.
        self.num_cached_tokens = 0
        # Those that have been made and have not finished.
        self.groups: dict[int, SequenceGroup] = {}
        # Ordered sets. A running sequence holds blocks, though it may not have a row in every step.
        self.running: dict[Sequence, None] = {}
        # Pre-empted sequences, and beams that found no room. They go before those that have never run.
        self.preempted: dict[Sequence, None] = {}
        # The next sequence that has never run. It is made once the one before it has started.
        self.unstarted: Sequence | None = None
        self.arrival = 0
        # Its place in its tenant's queue, which is its arrival until it has used up a turn.
        self.turn = 0
        self.sequences_this_turn = 0
        self.tokens_this_turn = 0
        self.last_remainder = 0
        self._factory = factory
        self.make_next_group()

    @property
    def num_groups(self) -> int:
        """That have yet to finish."""
        return len(self.groups) + len(self._factory.unmade)

    @property
    def num_unfinished_sequences(self) -> int:
        """Counts each beam search at its full width."""
        return self.num_groups * self.job.sampling.beam_width

    @property
    def num_waiting(self) -> int:
        return len(self.preempted) + (self.unstarted is not None) + len(self._factory.unmade)

    @property
    def next_waiting(self) -> Sequence | None:
        return next(iter(self.preempted), self.unstarted)

    @property
    def num_blocks(self) -> int:
        """That its running sequences hold. Only their prompts count as shared."""
        prompts = {sequence.prompt for sequence in self.running}
        num_own = sum(len(sequence.block_table) - sequence.num_borrowed_blocks for sequence in self.running)
        num_side_blocks = sum(sequence.num_side_blocks for sequence in self.running)
        return max(num_own + sum(len(prompt.blocks) for prompt in prompts), num_side_blocks)

    def update_throttled(self) -> None:
        self.throttled = self.is_detokenizer_behind or bool(self.job.adapter and not self.adapter_handle)

    def make_next_group(self) -> None:
        self.unstarted = sequence = self._factory.make_next() if self._factory.unmade else None
        if sequence is None:
            return
        if sequence.sampling.beam_width > 1:
            self.groups[sequence.seq_group] = BeamSearchGroup(sequence, is_alone=len(self.job.prompts) == 1)
        else:
            self.groups[sequence.seq_group] = SingleSequenceGroup(sequence)

    def pop_group(self, seq_group: int) -> list[Sequence]:
        """Forgets a group. Returns the sequences that were made for it."""
        self._factory.unmade.pop(seq_group, None)
        group = self.groups.pop(seq_group, None)
        return group.sequences if group else []
