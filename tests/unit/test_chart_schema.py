from deploy import schema


def test_the_charts_schema_follows_the_configurations_model():
    assert schema.SCHEMA.read_text() == schema.generate(), "regenerate it: python deploy/schema.py"
