# Sends a message for each failed check, new finding and failure. It needs a notification block: see docs/operations.md.
#
#   prefect automation create --from-file deployments/automation.yaml
name: posteval alerts
trigger:
  type: event
  posture: Reactive
  expect: [posteval.check.failed, posteval.finding.raised, posteval.work.failed]
  match:
    prefect.resource.id: posteval.run.*
  threshold: 1
  within: 0
actions:
  - type: send-notification
    block_document_id: 00000000-0000-0000-0000-000000000000  # your block's id
    subject: "{{ event.resource.name }}: {{ event.payload.code }}"
    body: "{{ event.payload.message }} Report: {{ event.payload.report }}"
