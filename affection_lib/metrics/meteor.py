"""METEOR 1.5 (Denkowski and Lavie 2014): the real program aligns, and reports its counts.

Loading its paraphrase table takes seconds, so one Java process serves every call.
"""

import atexit
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any

import numpy as np

from affection_lib.base.progress import track
from affection_lib.metrics.java import (
    OPTIONS,
    PROGRAMS,
    cut_note,
    failure,
    installed,
    java,
    last_words,
    one_line,
)
from affection_lib.metrics.measure import Measure, Unavailable
from affection_lib.metrics.overlap import References

JAR = PROGRAMS / "meteor" / "meteor-1.5.jar"
MAX_BYTES = 1500  # aligning repetitive text takes cubic time
SECONDS_TO_ANSWER = 180.0

# The program's parameters for English; the weights are for exact, stem, synonym and paraphrase.
ALPHA, BETA, GAMMA, DELTA = 0.85, 0.2, 0.6, 0.75
WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])
# Its 23 counts. Pairs are (caption, reference); MATCHES is [4 kinds, content or function, pair].
LENGTHS, FUNCTION_WORDS, MATCHES = slice(0, 2), slice(2, 4), slice(4, 20)
CHUNKS, MATCHED, COUNTS = 20, slice(21, 23), 23


def meteor(captions: Sequence[str], references: References, pooled: bool = False) -> Measure:
    """The mean of the photos' scores, or the score of their pooled counts."""
    pairs = list(zip(captions, references.texts, strict=True))
    counts = np.array([PROGRAM.align(*pair) for pair in track(pairs, "METEOR")])
    whole = (counts[:, MATCHED] == counts[:, LENGTHS]).all(1) & (counts[:, CHUNKS] == 1)
    counts[whole, CHUNKS] = 0  # a perfect match is not fragmented
    note = cut_note(captions, references.texts, MAX_BYTES)
    measure = Measure(counts, _formula, note=note)
    return measure if pooled else Measure.mean(measure.per_photo / measure.scale, note=note)


def _formula(counts: np.ndarray) -> np.ndarray:
    matches = counts[..., MATCHES].reshape(*counts.shape[:-1], 4, 2, 2)
    matched = np.einsum("...kwp,k,w->...p", matches, WEIGHTS, [DELTA, 1 - DELTA])
    function = counts[..., FUNCTION_WORDS]
    shares = matched / (DELTA * (counts[..., LENGTHS] - function) + (1 - DELTA) * function)
    f_mean = 1 / ((1 - ALPHA) / shares[..., 0] + ALPHA / shares[..., 1])
    fragmentation = counts[..., CHUNKS] / counts[..., MATCHED].mean(-1)
    return np.nan_to_num(f_mean * (1 - GAMMA * fragmentation**BETA))


class Program:
    """The Java process, asked one line at a time. After a failure the next call starts another."""

    def __init__(self) -> None:
        self._process: Any = None
        self._log: IO[bytes]
        self._lock = threading.RLock()

    def start(self) -> None:
        """Returns at once, so other work can go on while the tables load."""
        with self._lock:
            if self._process and self._process.poll() is None:
                return
            self.stop()
            memory = ["-Xms1200m", "-Xmn200m", "-Xmx2g", "-XX:+UseSerialGC"]  # loads fastest
            program, jar = java(), installed(JAR)
            arguments = ["-jar", str(jar), "-", "-", "-stdio", "-l", "en", "-norm"]
            # Left to itself, the program cannot find this table if its path holds a space.
            arguments += ["-a", str(JAR.parent / "data" / "paraphrase-en.gz")]
            try:
                self._log = tempfile.TemporaryFile()  # noqa: SIM115 (a full pipe would block Java)
                self._process = subprocess.Popen(
                    [program, *OPTIONS, *memory, *arguments],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                )
            except OSError as error:
                raise failure("METEOR", str(error)) from None
            # A closing kernel kills its children, and waits 29 s for one that nobody reaps.
            threading.Thread(target=self._process.wait, daemon=True).start()

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.wait()
            for stream in (process.stdin, process.stdout, self._log):
                with suppress(OSError):
                    stream.close()

    def align(self, caption: str, references: Sequence[str]) -> list[float]:
        """The counts of the caption's alignment with the reference that suits it best."""
        texts = [one_line(text, MAX_BYTES).replace("|||", "") for text in (*references, caption)]
        with self._lock:
            self.start()
            try:
                return self._ask(" ||| ".join(["SCORE", *texts]))
            except BaseException:  # also an interrupt: a late answer must not go to the next photo
                self.stop()
                raise

    def _ask(self, line: str) -> list[float]:
        watchdog = threading.Timer(SECONDS_TO_ANSWER, self._process.kill)
        watchdog.start()
        try:
            answer = b""
            with suppress(OSError, ValueError):
                self._process.stdin.write(f"{line}\n".encode())
                self._process.stdin.flush()
                answer = self._process.stdout.readline()
                if len(counts := list(map(float, answer.split()))) == COUNTS:
                    return counts
            raise self._failure(answer)
        finally:
            watchdog.cancel()

    def _failure(self, answer: bytes) -> Unavailable:
        self._log.seek(0)
        cause = last_words(self._log.read() + answer)
        return failure("METEOR", cause or f"it ended, or was silent for {SECONDS_TO_ANSWER:.0f} s")


PROGRAM = Program()
atexit.register(PROGRAM.stop)
