from tests.support.shared import CHECKOUT


def section(page, heading):
    return (CHECKOUT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
