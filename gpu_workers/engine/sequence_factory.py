"""Makes a job's sequences one at a time, so that those which have not started cost next to nothing."""

from collections import Counter, abc

from gpu_workers.engine.grammar import JobGrammar
from gpu_workers.engine.prompt import Prompt
from gpu_workers.engine.sequence import Sequence
from gpu_workers.engine.token_rules import TokenRules
from tokenline.protocol.request import Job

# For each sequence group that has yet to finish, the tokens that earlier attempts logged.
Unfinished = abc.Mapping[int, abc.Sequence[int]]


class SequenceFactory:
    def __init__(self, attempt: str, job: Job, unfinished: Unfinished, grammar: JobGrammar | None) -> None:
        # The groups that it has yet to make, last first.
        self.unmade = {seq_group: unfinished[seq_group] for seq_group in sorted(unfinished, reverse=True)}
        self.job = job
        self.grammar = grammar
        self._attempt = attempt
        self._rules = TokenRules(job.sampling)
        self._prompt_index = 0
        self._prompt = Prompt(job.prompts[0], job.cache_salt)
        # Each prompt of a list samples as it would alone, except that repeats of one prompt differ.
        self._earlier_prompts: Counter[tuple[int, ...]] = Counter()
        self._num_repeats = 0

    def make_next(self) -> Sequence:
        """The first sequence of the next group."""
        seq_group, logged_tokens = self.unmade.popitem()
        groups_per_prompt = self.job.sampling.seq_groups_per_prompt
        prompt_index, offset = divmod(seq_group, groups_per_prompt)
        if prompt_index != self._prompt_index:
            self._move_to_prompt(prompt_index)
        return Sequence(
            attempt=self._attempt,
            seq_group=seq_group,
            prompt=self._prompt,
            logged_tokens=logged_tokens,
            max_tokens=self.job.max_tokens[prompt_index],
            sampling=self.job.sampling,
            rules=self._rules,
            rng_stream=self._num_repeats * groups_per_prompt + offset,
            grammar=self.grammar,
            scores_prompt=self.job.scores_prompt(seq_group),
        )

    def _move_to_prompt(self, index: int) -> None:
        prompts = self.job.prompts
        self._earlier_prompts.update(prompts[self._prompt_index : index])
        self._num_repeats = self._earlier_prompts[prompts[index]]
        self._prompt_index = index
        self._prompt = Prompt(prompts[index], self.job.cache_salt)
