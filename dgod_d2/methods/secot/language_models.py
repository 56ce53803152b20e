"""Single-turn chat with a language model or a captioner, locally or at an OpenAI-compatible endpoint."""

import base64
import io
import json
import os
from collections.abc import Callable
from http.client import HTTPException
from typing import Any
from urllib.request import Request, urlopen

from PIL import Image

from dgod_d2.errors import DGODError

ChatFunction = Callable[[str, Image.Image | None], str]
_MAX_TOKEN_COUNT = 60
_TIMEOUT_SECONDS = 120


def connect_remote_model(endpoint: str, model: str) -> ChatFunction:
    """
    Return a chat function for `model` at the base URL `endpoint`.

    The API key is read only from DGOD_API_KEY, so that no other service's key is sent to this endpoint.
    """
    if not endpoint.startswith(("http://", "https://")):
        raise DGODError(f"An endpoint is a URL such as http://localhost:8000/v1, not {endpoint!r}.")
    url = f"{endpoint.rstrip('/')}/chat/completions"

    def complete_chat(prompt: str, image: Image.Image | None) -> str:
        content: Any = prompt
        if image is not None:
            image.save(encoded := io.BytesIO(), "JPEG")
            data_url = f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
            content = [{"type": "image_url", "image_url": {"url": data_url}}, {"type": "text", "text": prompt}]
        body = {"model": model, "messages": [{"role": "user", "content": content}]}
        request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        if key := os.environ.get("DGOD_API_KEY", "").strip():
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                return json.load(response)["choices"][0]["message"]["content"].strip()
        except (OSError, HTTPException) as error:
            raise DGODError(f"{url} returned no response for the model {model}: {error}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DGODError(f"The response from {url} is not a chat completion.") from error

    return complete_chat


def load_local_model(model: str, *, sees_images: bool) -> ChatFunction:
    """Load an instruction-tuned `model` from the Hugging Face hub or a directory. Decoding is greedy."""
    try:
        import transformers
    except ImportError as error:
        raise DGODError('Local models need transformers: pip install ".[prompts]" in the checkout.') from error
    task: Any = "image-text-to-text" if sees_images else "text-generation"
    try:
        generate = transformers.pipeline(task, model, dtype="float32", trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise DGODError(f"Cannot load {model} for {task}: {error}") from error
    greedy: Any = {"generate_kwargs": {"do_sample": False}} if sees_images else {"do_sample": False}

    def complete_chat(prompt: str, image: Image.Image | None) -> str:
        content = [{"type": "image", "image": image}, {"type": "text", "text": prompt}]
        messages = [{"role": "user", "content": prompt if image is None else content}]
        output, *_ = generate(messages, return_full_text=False, max_new_tokens=_MAX_TOKEN_COUNT, **greedy)
        return output["generated_text"].strip()

    return complete_chat
