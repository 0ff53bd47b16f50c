"""Acting on another library's module once it is imported, without importing it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


class ImportWatcher(MetaPathFinder):
    """Calls each action with the module of its name: at once, or when that has been imported."""

    def __init__(self, actions: Mapping[str, Callable[[ModuleType], None]]) -> None:
        self._actions = dict(actions)

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for name, act in self._actions.items():
            if (module := sys.modules.get(name)) is not None:
                act(module)

    def stop(self) -> None:
        sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        others = (one for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec = next(filter(None, (one.find_spec(name, path, target) for one in others)), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                self._actions[name](module)

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
