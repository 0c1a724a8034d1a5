"""The README's chart: how many times better than `llama-server` at its best each figure is."""

from collections.abc import Mapping
from html import escape

_LABELS, _BARS, _ROW, _TOP = 330, 370, 26, 44
_WIDTH = _LABELS + _BARS + 60
_STYLE = "text{font:13px sans-serif;fill:#24292f}.bar{fill:#2f6fde}line{stroke:#57606a}"


def draw(ratios: Mapping[str, float], title: str) -> str:
    """Draw one bar for each label, as SVG."""
    scale, height = _BARS / max(*ratios.values(), 1), _TOP + _ROW * len(ratios) + 26
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}">',
        f'<style>{_STYLE}</style><rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="12" y="24" font-weight="bold">{escape(title)}</text>',
    ]
    for index, (name, ratio) in enumerate(ratios.items()):
        top, label = _TOP + _ROW * index, escape(name)
        end = _LABELS + max(ratio, 1) * scale
        parts += [
            f'<text x="{_LABELS - 8}" y="{top + 14}" text-anchor="end">{label}</text>',
            f'<rect class="bar" x="{_LABELS}" y="{top}" width="{ratio * scale:.0f}" height="18"/>',
            f'<text x="{end + 6:.0f}" y="{top + 14}">{ratio:.2f}</text>',
        ]
    even = f"{_LABELS + scale:.0f}"
    parts += [
        f'<line x1="{even}" x2="{even}" y1="{_TOP - 6}" y2="{height - 26}"/>',
        f'<text x="{even}" y="{height - 10}" text-anchor="middle">1 is a tie</text></svg>',
    ]
    return "\n".join(parts) + "\n"
