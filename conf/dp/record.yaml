name: record
