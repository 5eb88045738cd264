description: Three support desk tasks, model-written, that ship with everlearn
tasks:
  - name: billing
    train: ../../data/demo/billing.csv
    test: ../../data/demo/billing-test.csv
  - name: shipping
    train: ../../data/demo/shipping.csv
    test: ../../data/demo/shipping-test.csv
  - name: account
    train: ../../data/demo/account.csv
    test: ../../data/demo/account-test.csv
