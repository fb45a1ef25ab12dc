"""Extraction of text from the HTML of a report, for tests."""

import html
import re


def find_texts(page_html, pattern):
    """Return the text of the first group of each match, without tags."""
    fragments = re.findall(pattern, page_html, re.S)
    return [html.unescape(re.sub("<[^>]*>", "", fragment)) for fragment in fragments]


def read_headlines(page_html):
    return " ".join(find_texts(page_html, '<p class="answer">(.*?)</p>'))


def read_methods(page_html):
    [text] = find_texts(page_html, '<p class="methods">(.*?)</p>')
    return text


def read_table(page_html, index=-1):
    """Return the cells of a table by column name. The last table is that of the rows."""
    table_html = re.findall("<table.*?</table>", page_html, re.S)[index]
    names = find_texts(table_html, "<th [^>]*>(.*?)</th>")
    cells = find_texts(table_html, "<td>(.*?)</td>")
    return {name: cells[offset :: len(names)] for offset, name in enumerate(names)}
