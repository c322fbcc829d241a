"""An agent that only hands its address and key to the test, and waits until that takes the file away."""

import asyncio
import json
from pathlib import Path


async def agent(base_url, api_key, folder):
    path = Path(folder, "access.json")
    path.with_suffix(".new").write_text(json.dumps({"base_url": base_url, "api_key": api_key}))
    path.with_suffix(".new").rename(path)
    while path.exists():
        await asyncio.sleep(0.01)
    return 1
