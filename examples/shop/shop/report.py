SALES = [("Kettle", 12), ("Teapot", 31), ("Mug", 7)]


def summarise(week: int) -> dict:
    items = [{"title": title, "sold": sold} for title, sold in sorted(SALES, key=lambda s: -s[1])]
    headline = f"{items[0]['title']} sold best in week {week}."
    return {"result": {"headline": headline, "items": items}}
