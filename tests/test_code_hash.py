"""`code_hash`: which edits change a function's fingerprint."""

import functools
import runpy

import pytest

from agentic_test.project.code import code_hash

# It has the syntax whose tree differs between versions of Python.
SAMPLE = r'''
async def f(a, /, b: int = 0, *c, d=None, e, **g) -> "list[int]":
    """A docstring."""
    class Inner(dict, metaclass=type):
        x: int = 0x10
    text = f"{a!r:>{b}} " "and" f"{d=}{e:{b}}{e:}" f"" '\U0001fae8\ud800'
    async with a as one, b:
        del one, text
    try:
        from . import thing
        print({**g, 1: b"\0"}, [x async for x in c if x], a[1:, ...], 1e400, -2j, lambda: True)
    except* ValueError:
        raise
    match a:
        case None | False | [1, *_] | {"k": 0} | Inner(x=0) if b:
            return f"plain"
'''


@pytest.fixture
def hash_of(tmp_path):
    def hash_of(source):
        (tmp_path / "module.py").write_text(source)
        return code_hash(runpy.run_path(str(tmp_path / "module.py"))["f"])

    return hash_of


def test_the_hash_is_stored_data_and_the_same_on_every_python(hash_of):
    assert hash_of(SAMPLE) == "6cbc8394989edec2"


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("def f(a): return a+1", '\n\n# Note\ndef f(\n a,\n):\n "Doc."\n return (a + 1)  # why'),
        ("def f(): pass", "def f():\n '''Doc.'''"),
        ("def f():\n def g(): return 1", "def f():\n def g():\n  'Doc.'\n  return 1"),
        ("def f(): return u'ab', 0XFF, f'c'", 'def f(): return ("a" "b", 255, "c")'),
        ("def f(a): return f'x{a}yz'", "def f(a): return 'x' f'{ a }y' 'z'"),
        ("def f(a, b): del (a, b)", "def f(a, b): del a, b"),
        ("def f(): return 1", "def g(): return 1\nf = g"),
        ("f = lambda: 1", "g = lambda: 2\nf = (\n lambda: 1\n)"),
    ],
)
def test_spelling_changes_nothing(hash_of, one, other):
    assert hash_of(one) == hash_of(other)


def test_each_other_edit_changes_it(hash_of):
    values = ["0", "1", "True", "False", "None", "1.0", "''", "b''", "'1'", "a", "'a'", "-a", "()"]
    values += ["[]", "a[1:]", "a[:1]", "f'{a}'", "f'{a!r}'", "{**a}", "{a}", "a < 1", "a <= 1"]
    values += ["[[a], a]", "[[a, a]]", "a(*a)", "a(**a)", "+".join(["a"] * 700)]
    sources = [f"def f(a): return {value}" for value in values]
    sources += ["def f(a=0): return a", "def f(*, a): return a", "async def f(a): return a"]
    sources += ["@(lambda g: g)\ndef f(a): return a", "def f(a):\n if a:\n  a()\n a()"]
    sources += ["def f(a):\n if a:\n  a()\n  a()", "def f(a):\n if a: pass\n else: a()"]
    assert len(set(map(hash_of, sources))) == len(sources)


def test_it_looks_through_wrappers_and_needs_no_source():
    class Check:
        def __call__(self):
            return 1

    forms = Check(), Check().__call__, functools.partial(Check()), functools.cache(Check.__call__)
    assert len(set(map(code_hash, forms))) == 1
    assert len({code_hash(eval(f"lambda: {n}")) for n in (1, 2, 2)} | {code_hash(len)}) == 3
