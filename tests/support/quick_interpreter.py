"""Skip work that Triton's interpreter repeats or discards. No computed value changes."""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter


def install():
    # It widens every integer sum to test for overflow, and outside its debug mode drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches the whole language again at each call of a device function. Once a launch is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()
    languages = {}

    def patch_once(function):
        scope = function.__globals__
        if function not in languages:
            languages[function] = tuple(any(value is module for value in scope.values()) for module in (tl, tl.core))
        if languages[function] in patched:
            return None
        patched.add(languages[function])
        return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
