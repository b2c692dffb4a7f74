"""Importing this lets verl 0.7.0 import its vLLM server without a network. Name it in `VERL_USE_EXTERNAL_MODULES`.

That import would download the vocabulary of gpt-oss, which no other model needs.
"""

import openai_harmony

openai_harmony.load_harmony_encoding = lambda name: None
