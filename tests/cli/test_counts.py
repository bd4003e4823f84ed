import pytest

from fastopt.cli.counts import read_counts


@pytest.fixture
def read(tmp_path):
    def run(text, column=None, encoding="utf-8"):
        path = tmp_path / "counts.csv"
        path.write_bytes(text.encode(encoding))
        return read_counts(path, column)

    return run


@pytest.mark.parametrize(
    "text",
    [
        "13\n0\n8",
        "13,0,8\n",
        "texts\r\n13\r\n0\r\n8\r\n\r\n",
        "1.300000000000000000e+01\n0.000000000000000000e+00\n8.000000000000000000e+00\n",
        "day,count\n1,13\n2,0\n3,8\n",
        "1,13\r2,0\r3,8\r",
        '"Count","day"\n"13","1"\n"0","2"\n"8","3"\n',
        "sep=;\nTag;Anzahl;\n1;13,0;\n;;\n2;0,0;\n3;8,0;\n",
        "# From my phone\ndate\ttexts\n2024-01-30\t13\n2024-01-31\t0\n2024-02-01\t8\n",
        "Texts, 2024\n\nday,count\n1,13\n2,0\n3,8\nTotal,21\n",
        "day   count\n  1    13.0\n  2     0.0\n  3     8.0\n",
        "texts,date,remarks\n13,2024-01-30,busy\n0,2024-01-31,\n8,2024-02-01,\n",
        ",day,count\n0,1,13\n1,2,0\n2,3,8\n",
    ],
)
def test_the_ways_that_people_write_counts(read, text):
    assert read(text) == [13, 0, 8]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(read, encoding):
    assert read("année,reçus\n1,13\n2,8\n", "reçus", encoding) == [13, 8]


def test_a_column_by_name_or_number(read):
    text = "day,sent,received\n1,5,6\n2,7,8\n"
    assert (read(text, "Sent"), read(text, "3")) == ([5, 7], [6, 8])
    with pytest.raises(ValueError, match="no single column is 'lost'; give one of 'day', 'sent'"):
        read(text, "lost")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no numbers"),
        ("PK\x03\x04\0\0", "not a text file"),
        ("day,sent,received\n1,5,6\n2,7,8\n", "--column"),
        ("day,count\n1,\n2,8\n", "line 2 has ''"),
        ("count\nNA\n8\n", "line 2 has 'NA'"),
        ("count\n13\n#REF!\n8\n", "line 3 has '#REF!'"),
        ("count\n13\n\n8\n", "line 3 is empty"),
        ("day,count\n1,13\n2,-8\n", "line 3 has '-8'"),
        ("day,count\n1,13\n2,8.5\n", "line 3 has '8.5'"),
        ("day;count\n1;13\n2;1.000\n", "thousands separator"),
        ("day,count\n1,13\n2,1,000\n3,8\n", "line 3 has 3 cells"),
        ("day,count\n1,13\nTotal,13\n2,8\n", "line 3 .* looks like a total"),
        ("day,2024\n1,13\n2,8\n", "line 1 .* or a title"),
        ("count\nl3\n8\n", "line 2 has 'l3'"),
        ("year\n1851\n1852\n", "--column"),
        ("date,texts\n2024-01-30,\n2024-01-31,8\n", "line 2 has ''"),
        ("day,count\n2,13\n1,8\n", "line 3 .* sort the rows"),
    ],
)
def test_what_could_be_misread_is_refused(read, text, message):
    with pytest.raises(ValueError, match=f"counts.csv: .*{message}"):
        read(text)
