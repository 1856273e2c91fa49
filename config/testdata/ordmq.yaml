# The shop's messaging.
broker:
  url: ${SHOP_BROKER:-mem://shop}

store:
  url: postgres://shop@localhost/shop
  sql:
    retention: 48h

topics:
  orders:
    partitions: 16
    groups: [audit]

producer:
  buffer: 1000

consumers:
  billing:
    topic: orders
    tags: paid || refunded
    concurrency: 256
    handler_timeout: 30s
    max_attempts: 10
    id:
      json: event.id
