"""Logits processors as users write them."""

import torch
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor


class Counting(AdapterLogitsProcessor):
    """Makes a request's tokens count up from the one that it names."""

    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        first = (params.extra_args or {}).get("first")

        def count(chosen, logits):
            wanted = chosen[-1] + 1 if chosen else first
            return torch.where(torch.arange(len(logits)) == wanted, logits, -torch.inf)

        return first and count


class OnlyLikeliest(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return True

    def new_req_logits_processor(self, params):
        def keep(_chosen, logits):
            return torch.where(logits == logits.max(), logits, -torch.inf)

        return keep if (params.extra_args or {}).get("likeliest") else None
