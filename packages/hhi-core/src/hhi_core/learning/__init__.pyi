from .caption_cache import CaptionCache
from .clauses import join_clauses, split_clauses
from .config import MAX_PROMPTS, SENTENCE_ENCODER, TextEncoderConfig, TextKind
from .directing import DirectablePipeline
from .limits import MAX_SECONDS, MIN_SECONDS, STARTER_MAX_SECONDS, check_prompt, check_seconds
from .model import CheckpointMetadata, LatentModel, TextModel, load_text_encoder, require_denoiser
from .pipeline import (
    DEFAULT_SECONDS,
    GENERATION_BATCH_SIZE,
    AcceptedPrompt,
    LatentPipeline,
    Pipeline,
    broadcast_durations,
)
from .prompt_index import collect_examples, extract_stems
from .text import TextEncoder, TextFeatures, build_clip_text_encoder, suppress_transformers_logging

__all__ = [
    "DEFAULT_SECONDS",
    "GENERATION_BATCH_SIZE",
    "MAX_PROMPTS",
    "MAX_SECONDS",
    "MIN_SECONDS",
    "SENTENCE_ENCODER",
    "STARTER_MAX_SECONDS",
    "AcceptedPrompt",
    "CaptionCache",
    "CheckpointMetadata",
    "DirectablePipeline",
    "LatentModel",
    "LatentPipeline",
    "Pipeline",
    "TextEncoder",
    "TextEncoderConfig",
    "TextFeatures",
    "TextKind",
    "TextModel",
    "broadcast_durations",
    "build_clip_text_encoder",
    "check_prompt",
    "check_seconds",
    "collect_examples",
    "extract_stems",
    "join_clauses",
    "load_text_encoder",
    "require_denoiser",
    "split_clauses",
    "suppress_transformers_logging",
]
