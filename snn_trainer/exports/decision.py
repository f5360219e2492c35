"""A classifier's decision in an exported C++ file: the outputs of a window, pooled as ``losses.pooled`` does."""

from typing import Any, NamedTuple

from ..errors import InputError, inform, one_of, whole_number
from ..losses import POOLS

# For each pool: how output i, which is x, changes `sum`; and the score. `steps` counts those before this one.
_CODE = {
    "mean": ("sum += x;", "sum / steps"),
    "count": ("sum += x;", "sum"),
    "max": ("sum = steps == 0 || x > sum ? x : sum;", "sum"),
    "last": ("sum = x;", "sum"),
    "softmax": ("sum += expf(x - largest) / total;", "sum"),
    "first_spike": ("sum += x;\n    window.waited[i] += sum == 0;", "sum / (sum + 1) - window.waited[i]"),
}
_SOFTMAX = """\
  float largest = outputs[0], total = 0;
  for (int32_t i = 1; i < {width}; ++i) largest = fmaxf(largest, outputs[i]);
  for (int32_t i = 0; i < {width}; ++i) total += expf(outputs[i] - largest);
"""


class Decision(NamedTuple):
    """``population`` outputs stand for each class, side by side."""

    pool: str
    population: int = 1

    @classmethod
    def of(cls, net: Any, pool: str | None, population: int | None) -> "Decision | None":
        """What is asked for; or else a Classifier's own, unless only its code knows it."""
        if pool is None and population is not None:
            raise InputError("population says how outputs are pooled into a decision, so it needs pool= too.")
        if pool is not None:
            one_of("pool", pool, POOLS)
            return cls(pool, whole_number("population", population or 1))
        if not hasattr(net, "decide"):
            return None
        if (own := net.final_pool) is None:
            inform(f"The file has no decision: {type(net).__name__} makes that in its own way. pool= adds a plain one.")
            return None
        return cls(own, net.population or 1)

    def summary(self, prefix: str, width: int) -> str:
        return _SUMMARY.format(prefix=prefix, pool=self.pool, classes=width // self.population)

    def definitions(self, width: int) -> str:
        """The struct ``Window``, and the function ``pool`` that adds a step's outputs to one."""
        if width % self.population:
            raise InputError(f"population={self.population} does not divide the {width} outputs.")
        before = _SOFTMAX.format(width=width) if self.pool == "softmax" else ""
        return _WINDOW.format(width=width, before=before, change=_CODE[self.pool][0])

    def functions(self, prefix: str, width: int) -> str:
        classes = width // self.population
        return _FUNCTIONS.format(prefix=prefix, classes=classes, each=self.population, score=_CODE[self.pool][1])


_SUMMARY = """\
//   void {prefix}_open_window(void* state);   Call it before the first step that counts, if earlier ones do not.
//   int {prefix}_decide(const void* state, float* scores);
//       The class, by the "{pool}" of the window so far, or -1 if all tie. scores takes {classes} values, or is null.
"""
_WINDOW = """\
struct Window {{
  int32_t steps;
  float sums[{width}], waited[{width}];
}};

void pool(Window& window, const float* outputs) {{
  const int32_t steps = window.steps++;
{before}  for (int32_t i = 0; i < {width}; ++i) {{
    const float x = outputs[i];
    float& sum = window.sums[i];
    {change}
  }}
}}"""
_FUNCTIONS = """
extern "C" void {prefix}_open_window(void* state) {{ memset(&static_cast<State*>(state)->window, 0, sizeof(Window)); }}

extern "C" int {prefix}_decide(const void* state, float* scores) {{
  const Window& window = static_cast<const State*>(state)->window;
  const float steps = window.steps > 0 ? window.steps : 1;
  int best = 0;
  float highest = 0;
  bool all_tie = {classes} > 1;
  for (int32_t label = 0; label < {classes}; ++label) {{
    float score = 0;
    for (int32_t i = label * {each}; i < (label + 1) * {each}; ++i) {{
      const float sum = window.sums[i];
      score += {score};
    }}
    score /= {each};
    if (scores) scores[label] = score;
    if (label > 0 && score != highest) all_tie = false;
    if (label == 0 || score > highest) best = label, highest = score;
  }}
  return all_tie ? -1 : best;
}}
"""
