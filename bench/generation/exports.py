"""An exported decoder, uploaded with no options, beside onnxruntime: the same greedy tokens, and no slower."""

import os
import time
from pathlib import Path
from statistics import median

from tokenizers import Tokenizer

from bench.generation.reference import Reference
from bench.generation.streams import Completion, complete, connect, standing_still, together, upload
from bench.load.run import Run
from bench.text.folders import PROSE

_SETTLE_SECONDS = 0.3
"""Both sides' threads poll for a while after their work, which would slow the other."""


def compete(run: Run) -> None:
    for folder in run.arguments.models:
        with run.server() as server:
            run.announce(f"\nUploading {folder.name} to {server.worker()['device']}")
            upload(server, folder)
            contest = _Contest(run, server.url, folder)
            with standing_still(run, server):
                for title, case in {"tokens": contest.tokens, "speed": contest.speed}.items():
                    if run.arguments.only in (None, title):
                        run.announce(title.capitalize())
                        case()


class _Contest:
    def __init__(self, run: Run, url: str, folder: Path) -> None:
        self.run, self.url, self.arguments = run, url, run.arguments
        self.client, self.reference = connect(url), Reference(folder)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._offsets = self.tokenizer.encode(PROSE[:200_000], add_special_tokens=False).offsets

    def prompt(self, length: int, number: int = 0) -> str:
        """A stretch of prose that has exactly so many tokens."""
        starts = range(293 * number, len(self._offsets) - length)
        extra = len(self.tokenizer.encode(""))
        texts = (PROSE[self._offsets[at][0] : self._offsets[at + length - extra - 1][1]] for at in starts)
        return next(text for text in texts if len(self.tokenizer.encode(text)) == length)

    def ours(self, prompt: str, count: int) -> Completion:
        return complete(self.client, count, prompt)

    def theirs(self, prompt: str, count: int) -> Completion:
        start, ids, times = time.monotonic(), [], []
        for token in self.reference.tokens(self.tokenizer.encode(prompt).ids, count):
            ids.append(token)
            times.append(time.monotonic())
        return Completion([self.tokenizer.decode(ids)], times, len(ids), start)

    def tokens(self) -> None:
        lengths, count = self.arguments.prompts, self.arguments.tokens
        lengths = [*lengths, *(3 + 37 * n % max(lengths) for n in range(self.arguments.streams - len(lengths)))]
        prompts = [self.prompt(length, number) for number, length in enumerate(lengths)]
        expected = [self.theirs(prompt, count) for prompt in prompts]
        alone = [self.ours(prompt, count) for prompt in prompts]
        at_once = together(self.url, count, prompts)
        overlap = max(sum(other.times[0] <= one.times[0] < other.times[-1] for other in at_once) for one in at_once)
        for title, found in (("alone", alone), (f"sent at once, of which {overlap} ran together", at_once)):
            pairs = zip(found, expected, strict=True)
            wrong = [(one, wanted) for one, wanted in pairs if (one.text, one.tokens) != (wanted.text, wanted.tokens)]
            right = f"{len(found) - len(wrong)} of {len(found)}"
            self.run.expect(not wrong, f"{right} answers of {count} tokens equal onnxruntime's, {title}")
            for one, wanted in wrong[:3]:
                print(f"    Fuseline:    {one.text!r}\n    onnxruntime: {wanted.text!r}")

    def speed(self) -> None:
        count, ratios = self.arguments.tokens, {}
        print("\n| Prompt | | Tokens/s | First token | Tokens/s after it |\n|---:|---|---:|---:|---:|")
        for length in self.arguments.prompts:
            prompt, results = self.prompt(length), {self.theirs: [], self.ours: []}
            for size in (2, *[count] * self.arguments.rounds):
                for side, found in results.items():
                    time.sleep(_SETTLE_SECONDS)
                    found.append(side(prompt, size))
            rates = []
            for title, (_, *found) in zip(("onnxruntime", "Fuseline"), results.values(), strict=True):
                rates.append(median(one.rate for one in found))
                first, later = median(one.times[0] - one.start for one in found), median(o.later_rate for o in found)
                print(f"| {length} | {title} | {rates[-1]:,.1f} | {1e3 * first:,.0f} ms | {later:,.1f} |")
            ratios[length] = rates[1] / rates[0]
        print(f"\n  The load average was {os.getloadavg()[0]:.1f}.")
        if (streams := self.arguments.streams) > 1:
            length = self.arguments.prompts[0]
            found = together(self.url, count, [self.prompt(length, n) for n in range(streams)])
            seconds = max(one.times[-1] for one in found) - min(one.start for one in found)
            print(
                f"  {streams} streams with prompts of {length} get {streams * count / seconds:,.1f} tokens/s together."
            )
        for length, ratio in ratios.items():
            self.run.expect(ratio >= 1, f"with a prompt of {length}, {ratio:.2f} times onnxruntime's tokens/s")
