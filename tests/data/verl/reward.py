import re


def compute_score(data_source, solution_str, ground_truth, extra_info=None, tidiness=0.0, full=1.0):
    assert data_source == "openai/gsm8k" and extra_info["split"] in ("train", "test")
    marked = re.findall(r"#### (-?[\d,]+)", solution_str)
    right = bool(marked) and marked[-1].replace(",", "") == ground_truth
    tidy = sum(map(str.isalnum, solution_str)) / max(len(solution_str), 1)
    return {"score": full * right + tidiness * tidy, "acc": right}
