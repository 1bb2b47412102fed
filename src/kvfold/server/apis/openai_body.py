"""The fields that completions and chat completions share, with those of vLLM, llama.cpp and Ollama."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, SkipValidation, field_validator

from kvfold.engine.sampling_params import CONSTRAINTS, OptionError, check_number
from kvfold.server.apis.base import MOST_BIASES, Context, GenerationBody, Json, ListOf
from kvfold.server.apis.content import format_options

MOST_CHOICES = 128

_LLAMA_CPP_WINDOW = 64
_OLLAMA_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "seed", "stop"}
_OLLAMA_SAMPLING |= {"repeat_penalty", "repeat_last_n", "num_predict"}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class OpenAIBody(GenerationBody):
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logit_bias: dict[int, float] | None = None
    response_format: Json | None = None

    # vLLM's
    structured_outputs: Json = {}
    guided_json: SkipValidation[Json | str | None] = None
    guided_regex: str | None = None
    guided_choice: ListOf[str] | None = None
    guided_grammar: str | None = None
    # llama.cpp's
    n_predict: int | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    json_schema: SkipValidation[Json | None] = None
    grammar: str | None = None
    # Ollama's
    options: Json = {}
    format: SkipValidation[Json | str | None] = None

    ignored: ClassVar = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "verbosity", "keep_alive"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "guided_decoding_backend"}
    )
    unsupported: ClassVar[dict[str, list[object]]] = {
        "suffix": [""],
        "modalities": [["text"]],
        "function_call": ["none", "auto"],
        **{name: [] for name in ("audio", "web_search_options", "chat_template", "prompt_embeds", "prompt_logprobs")},
        **{name: [[]] for name in ("functions", "bad_words", "allowed_token_ids", "logits_processors", "lora")},
        **{name: [0] for name in ("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "n_probs")},
        **{name: [1] for name in ("typical_p", "tfs_z")},
        "top_n_sigma": [0, -1],
        "truncate_prompt_tokens": [],
        "use_beam_search": [False],
        "documents": [[]],
    }

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _from_pairs(cls, given: Any) -> Any:
        """llama.cpp takes a list of pairs, in which false bans a token."""
        if isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given):
            return {str(token): -100 if bias is False else bias for token, bias in given}
        return given

    def _options(self, context: Context, choices: int, least_tokens: int = 1) -> Json:
        """Return the options of `Engine.submit` that these fields stand for."""
        if len(self.logit_bias or ()) * choices > MOST_BIASES:
            raise OptionError("logit_bias", f"logit_bias's entries times the choices may be at most {MOST_BIASES:,}.")
        options = self._ollama_options(context) | self._sampling() | self._constraint(context)
        named = "repeat_penalty", "repeat_last_n", "n_predict", "max_tokens", "max_completion_tokens", "logit_bias"
        options |= {name: value for name in named if (value := getattr(self, name)) is not None}
        longest = None
        for name in ("num_predict", "n_predict", "max_tokens", "max_completion_tokens"):
            if name in options:
                longest = options.pop(name)
                if longest not in (-1, -2):  # to llama.cpp, these are no limit
                    check_number(name, longest, least_tokens)
        if longest is not None:
            options["max_tokens"] = None if longest < 0 else longest
        window, penalty = options.pop("repeat_last_n", None), options.pop("repeat_penalty", None)
        if penalty is not None and "repetition_penalty" not in options:
            options["repetition_penalty"], window = penalty, _LLAMA_CPP_WINDOW if window is None else window
        return options | {"repetition_window": None if window == -1 else window}

    def _ollama_options(self, context: Context) -> Json:
        for name in self.options.keys() - _OLLAMA_SAMPLING:
            context.on_unknown(f"options.{name}", ())
        given = {name: self.options[name] for name in self.options.keys() & _OLLAMA_SAMPLING}
        return {name: value for name, value in given.items() if value is not None and (name, value) != ("seed", -1)}

    def _constraint(self, context: Context) -> Json:
        structured = {name: value for name, value in self.structured_outputs.items() if value not in (None, False)}
        is_any_object = structured.pop("json_object", False) or self.format == "json"
        given = [
            *format_options(self.response_format, "response_format").items(),
            *(("json_schema" if name == "json" else name, value) for name, value in structured.items()),
            *zip(
                CONSTRAINTS, (self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar), strict=True
            ),
            ("json_schema", self.json_schema),
            ("json_schema", {"type": "object"} if is_any_object else self.format or None),
            ("grammar", self.grammar or None),
        ]
        options: Json = {}
        for name, value in given:
            if name == "structural_tag":
                raise OptionError("structured_outputs", "structured_outputs.structural_tag is not supported.")
            if name not in CONSTRAINTS:
                context.on_unknown(f"structured_outputs.{name}", ())
            elif value is not None and options.setdefault(name, value) != value:
                raise OptionError(name, f"The request gives two different values for its {name}. Leave one out.")
        return options
