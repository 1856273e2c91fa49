module github.com/orderedmq/orderedmq

go 1.26.0
