// Package drivertest holds what the tests of several packages need to know
// about the drivers.
package drivertest
