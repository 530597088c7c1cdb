import gzip
import json
import re

import pytest
from conftest import jsonl, text, write

from prepare_data import prepare
from taper import UserError
from tapered_lm.text import EOT

DOCUMENTS = ['\u8001\u5e08, "hi";\nline two', "second\u2028one"]
QUOTED = '"\u8001\u5e08, ""hi"";\nline two"'
JSON = jsonl({"id": 1, "text": document} for document in [DOCUMENTS[0], None, "", DOCUMENTS[1]])


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", JSON),
        ("a.JSONL", "\ufeff" + JSON.replace("\n", "\r\n\r\n")),
        ("a.json.gz", gzip.compress(JSON.encode())),
        ("a.csv", f"id,text\n1,{QUOTED}\n2,{DOCUMENTS[1]}\n"),
        ("a.csv", f"\ufeffMy notes\r\n\r\n Text ;id\r\n{QUOTED};1\r\n;\r\n{DOCUMENTS[1]}\r\n"),
        ("a.tsv", f"id\ttext\n1\t{QUOTED}\n2\t{DOCUMENTS[1]}"),
        ("a.csv", f"text\n{QUOTED}\n{DOCUMENTS[1]}\n"),
    ],
)
@pytest.mark.parametrize("source", ["notes", "notes/{}"])
def test_each_record_is_a_document(name, content, source):
    write(f"notes/{name}", content)
    assert text(prepare([source.format(name)]), "val", "train") == EOT.join([*DOCUMENTS, ""])


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.jsonl", jsonl([{"id": 1, "body": "b"}]), "id, body.*--field"),
        ("a.csv", "id,body\n1,b\n", "id,body.*--field"),
        ("a.csv", "type,body\ntext,hello\nimage,cat\n", "type,body.*--field"),
        ("a.csv", ",type,body\n0,text,hello\n1,image,cat\n", "type,body.*--field"),
        ("a.jsonl", jsonl([{"text": ["a", "list"]}]), "line 1.*not text"),
        ("a.jsonl", JSON + '{"text": "cut', "line 5"),
        ("a.json", json.dumps([{"text": "a"}], indent=1), "line 1"),
        ("a.csv", 'id,text\n1,a\n2,"never closed\n3,c\n', "line 3"),
        ("a.csv", "id,text\n1,a comma, not quoted\n", "line 2: 3 cells"),
    ],
)
def test_records_that_cannot_be_read_are_named(name, content, cause):
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        prepare([write(name, content)])


def test_another_field_is_skipped_in_a_folder_unless_it_is_named(capsys):
    write("notes/a.jsonl", jsonl([{"body": "from the body, with half an emoji \ud83d"}]))
    write("notes/b.csv", "text\nfrom the text, with a comma in its one column")
    assert text(prepare(["notes"]), "val", "train").startswith("from the text, with")
    assert re.search("skipping .*a.jsonl.*body", capsys.readouterr().out)
    assert text(prepare(["notes"], field="body"), "val", "train").endswith(f"emoji ?{EOT}")
