
import pathlib, time

def letters(completion):
    """The share of lower-case letters. It waits while the run has as many steps as the file `hold` says."""
    here = pathlib.Path(__file__).parent
    while True:
        try:
            if len((here / "run/metrics.jsonl").read_text().splitlines()) < int((here / "hold").read_text()):
                break
        except FileNotFoundError:
            break
        time.sleep(0.05)
    return {"score": sum("a" <= char <= "z" for char in completion) / max(len(completion), 1), "chars": len(completion)}
