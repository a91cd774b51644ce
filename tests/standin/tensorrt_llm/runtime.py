"""The runner of encoder-decoder engines."""

import json
from pathlib import Path

import standin_model
import torch

from ._release import only_in
from .llmapi.mpi_session import mpi_rank, mpi_world_size

only_in(__name__, "1.0", "1.2")

# Any other name, `seed` among them, is dropped without a word.
_SAMPLING = {
    *("top_k", "top_p", "top_p_min", "top_p_reset_ids", "top_p_decay", "temperature"),
    *("min_tokens", "beam_search_diversity_rate", "length_penalty", "random_seed"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
}


class ModelRunnerCpp:
    @classmethod
    def from_dir(
        cls,
        engine_dir,
        *,
        is_enc_dec,
        rank=0,
        cross_kv_cache_fraction=None,
        kv_cache_free_gpu_memory_fraction=None,
        max_tokens_in_paged_kv_cache=None,
        kv_cache_enable_block_reuse=False,
        cuda_graph_mode=None,
        gather_generation_logits=False,
    ):
        self = cls()
        self.encoder, self.decoder = (
            json.loads(Path(engine_dir, half, "config.json").read_text())
            for half in ("encoder", "decoder")
        )
        model = self.decoder["pretrained_config"]
        assert is_enc_dec
        assert (rank, model["mapping"]["world_size"]) == (mpi_rank(), mpi_world_size())
        if cross_kv_cache_fraction is None:
            raise RuntimeError("Must set crossKvCacheFraction for encoder-decoder model")
        weights = Path(engine_dir, "decoder", f"rank{rank}.engine").read_text()
        self.network = None if rank else standin_model.model(weights, model["dtype"])
        self.gathers = gather_generation_logits
        return self

    def generate(
        self,
        batch_input_ids,
        *,
        encoder_input_ids,
        end_id,
        pad_id,
        return_dict,
        output_sequence_lengths,
        max_new_tokens=1,
        num_beams=1,
        output_generation_logits=False,
        output_log_probs=False,
        output_cum_log_probs=False,
        **kwargs,
    ):
        built, longest = self.decoder["build_config"], max(map(len, batch_input_ids))
        for size, limit in (
            (len(batch_input_ids), built["max_batch_size"]),
            (num_beams, built["max_beam_width"]),
            (longest, built["max_input_len"]),
            (longest + max_new_tokens, built["max_seq_len"]),
            (max(map(len, encoder_input_ids)), self.encoder["build_config"]["max_input_len"]),
        ):
            if size > limit:
                raise RuntimeError(f"{size} exceeds the engine or specified limit ({limit})")
        if self.network is None:
            return []
        settings = {
            name.removeprefix("random_"): kwargs[name] for name in kwargs.keys() & _SAMPLING
        }
        shape = (len(batch_input_ids), num_beams)
        outputs = {
            "output_ids": torch.full((*shape, built["max_seq_len"]), end_id, dtype=torch.int32),
            "sequence_lengths": torch.zeros(shape, dtype=torch.int32),
        }
        totals = torch.zeros(shape)
        logits = torch.zeros((*shape, max_new_tokens, self.network.config.vocab_size + 8))
        for row, (given, source) in enumerate(zip(batch_input_ids, encoder_input_ids, strict=True)):
            start = standin_model.Sequence(
                given.tolist(), max_new_tokens, end_id, settings, source.tolist()
            )
            for place, beam in enumerate(self._search(start, num_beams)):
                ids = beam.prompt + (beam.tokens[:-1] if beam.reason == "end" else beam.tokens)
                outputs["output_ids"][row, place, : len(ids)] = torch.tensor(ids)
                outputs["sequence_lengths"][row, place] = len(ids)
                totals[row, place] = beam.total if output_log_probs else 0
                logits[row, place, : len(beam.raw), :-8] = torch.stack(beam.raw)
        if output_cum_log_probs:
            outputs["cum_log_probs"] = totals
        if output_generation_logits and self.gathers:
            outputs["generation_logits"] = logits
        return outputs

    def _search(self, start, width):
        if width > 1:
            return standin_model.beams(self.network, start, width)
        standin_model.decode(self.network, [start])
        return [start]
