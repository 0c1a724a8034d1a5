# The questions and their answers are model-written. They compare two ways of running one model,
# and say nothing of its quality.
task: everyday
dataset_path: json
dataset_kwargs:
  data_files:
    test: task/questions.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
  - metric: acc_norm
