"""Auto classes, pipeline() and sentence-transformers all end in one from_pretrained."""

import contextlib
import functools
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from vramp._base.errors import Error
from vramp._libraries.session import Replacement, current_session


def replacements(modeling_utils: ModuleType) -> Iterator[Replacement]:
    original = vars(modeling_utils.PreTrainedModel)["from_pretrained"].__func__

    @functools.wraps(original)
    def from_pretrained(
        cls: Any, pretrained_model_name_or_path: Any, *arguments: Any, **options: Any
    ) -> Any:
        from vramp._transformers.build import Build
        from vramp._transformers.hub import Repository
        from vramp._transformers.reading import is_reading

        path, session = pretrained_model_name_or_path, current_session.get()
        if session is None or is_reading() or not isinstance(path, str | os.PathLike):
            return original(cls, path, *arguments, **options)
        if cls.can_generate():  # As transformers would, even if the weights are in the cache.
            with contextlib.suppress(Error):
                repository = Repository(os.fspath(path), options, options.get("subfolder") or "")
                repository.first_of("generation_config.json")
        try:
            build = Build(path, session.device, cls, dict(options), device_is_default=True)
        except Error as error:
            session.note_refusal(error)
            return original(cls, path, *arguments, **options)
        built = build.run(lambda folder, **given: original(cls, folder, *arguments, **given))
        session.note_model(built[0] if isinstance(built, tuple) else built)
        return built

    yield modeling_utils.PreTrainedModel, "from_pretrained", classmethod(from_pretrained)
