"""How many answers name one licensee of 10,000: `python -m bench.answers resnet minilm`."""

import argparse
import time

import srdw_fast as sf
from bench.answers.services import LICENSEE, SERVICES
from srdw_fast.forensics.answers.tracing import readings
from srdw_fast.forensics.answers.verdicts import judge
from srdw_fast.forensics.decoding import Decoder

NAMES = [f"licensee {number}" for number in range(10_000)]


def measure(name: str, key: sf.Key, most: int | None) -> str:
    """Stops at the first count of answers from which `trace_answers` names somebody."""
    service, limit = SERVICES[name]
    original, batches = service(key, most or limit)
    decoder, started = Decoder(key, NAMES), time.process_time()
    for stage in readings(original, key, [], batches)[0]:
        if (found := judge([stage], [], decoder, key)).licensees:
            break
    leader, bound = decoder.strongest(stage.readings[0], 2) or ("", 0)
    named = [suspect.name for suspect in found.licensees]
    outcome = "named" if named == [LICENSEE] else f"WRONGLY named {named}" if named else "not named"
    return (
        f"{outcome} after {found.answers} answers; {'the leaker' if leader == LICENSEE else 'an innocent'} leads with "
        f"log10 p = {bound:.1f}; {found.report.evidence[0].detail}; {found.more_answers} more; "
        f"{time.process_time() - started:.0f} CPU s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("services", nargs="+", choices=SERVICES)
    parser.add_argument("--keys", type=int, nargs="+", default=range(5), help="their numbers")
    parser.add_argument("--most", type=int, help="answers, in place of each service's own limit")
    given = parser.parse_args()
    for name in given.services:
        for number in given.keys:
            print(f"{name}, key {number}: {measure(name, sf.Key(bytes([number + 1]) * 32), given.most)}", flush=True)


if __name__ == "__main__":
    main()
